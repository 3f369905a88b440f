// A harmless program that is compiled and never run. Each ACTION_* symbol adds one action, as in actions.c.
using System;
using System.Runtime.InteropServices;

static class Program {
#if ACTION_REGISTRY
    [DllImport("advapi32.dll")]
    static extern int RegOpenKeyExA(IntPtr root, string name, int options, int access, out IntPtr key);
    [DllImport("advapi32.dll")]
    static extern int RegQueryValueExA(IntPtr key, string name, IntPtr reserved, IntPtr type, out int value, ref int size);
#endif
#if ACTION_PROCESSES
    [DllImport("kernel32.dll")] static extern IntPtr CreateToolhelp32Snapshot(int flags, int process);
    [DllImport("kernel32.dll")] static extern bool Process32NextW(IntPtr snapshot, int[] entry);
#endif
#if ACTION_COPY
    [DllImport("kernel32.dll")] static extern bool CopyFileA(string source, string target, bool failIfExists);
#endif
#if ACTION_HASH
    [DllImport("advapi32.dll")]
    static extern bool CryptAcquireContextA(out IntPtr provider, string container, string name, int type, uint flags);
    [DllImport("advapi32.dll")]
    static extern bool CryptCreateHash(IntPtr provider, int algorithm, IntPtr key, int flags, out IntPtr hash);
    [DllImport("advapi32.dll")] static extern bool CryptHashData(IntPtr hash, string data, int length, int flags);
#endif
#if ACTION_CONTEXT
    [DllImport("kernel32.dll")] static extern bool SetThreadContext(IntPtr thread, byte[] context);
#endif

    static void Main(string[] arguments) {
        int total = arguments.Length;
        string text = string.Concat(arguments);
#if ACTION_REGISTRY
        IntPtr key;
        int value, size = 4;
        if (RegOpenKeyExA((IntPtr)unchecked((int)0x80000001), text, 0, 0x20019, out key) == 0 &&
            RegQueryValueExA(key, null, IntPtr.Zero, IntPtr.Zero, out value, ref size) == 0) total += value;
#endif
#if ACTION_PROCESSES
        IntPtr snapshot = CreateToolhelp32Snapshot(2, 0);
        var entry = new int[142];
        entry[0] = 568;
        while (Process32NextW(snapshot, entry)) total++;
#endif
#if ACTION_COPY
        if (CopyFileA(text, text + total, true)) total++;
#endif
#if ACTION_HASH
        IntPtr provider, hash;
        if (CryptAcquireContextA(out provider, null, null, 24, 0xF0000000) &&
            CryptCreateHash(provider, 0x800C, IntPtr.Zero, 0, out hash) && CryptHashData(hash, text, text.Length, 0))
            total++;
#endif
#if ACTION_CONTEXT
        if (SetThreadContext((IntPtr)(-2), new byte[1232])) total++;
#endif
        Console.WriteLine("{0} {1}", text, total);
    }
}
