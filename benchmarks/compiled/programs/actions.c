/* A harmless program that is compiled and never run. Each ACTION_* macro adds one action. */
#include <windows.h>

#include <stdio.h>
#include <tlhelp32.h>
#include <wincrypt.h>

#ifdef USE_PTHREADS
#include <pthread.h>

/* Links winpthreads, whose cancellation code imports SetThreadContext. */
static void *return_argument(void *argument) { return argument; }
#endif

#ifdef ACTION_REGISTRY
static int read_registry_value(const char *key_name) {
    HKEY key;
    DWORD value = 0, size = sizeof value;
    if (RegOpenKeyExA(HKEY_CURRENT_USER, key_name, 0, KEY_READ, &key) != ERROR_SUCCESS) return 0;
    RegQueryValueExA(key, NULL, NULL, NULL, (BYTE *)&value, &size);
    RegCloseKey(key);
    return (int)value;
}
#endif

#ifdef ACTION_PROCESSES
static int count_processes(void) {
    HANDLE snapshot = CreateToolhelp32Snapshot(TH32CS_SNAPPROCESS, 0);
    PROCESSENTRY32W entry = {.dwSize = sizeof entry};
    int count = 0;
    for (BOOL found = Process32FirstW(snapshot, &entry); found; found = Process32NextW(snapshot, &entry)) count++;
    return count;
}
#endif

#ifdef ACTION_HASH
static int hash_text(const char *text, DWORD length) {
    HCRYPTPROV provider;
    HCRYPTHASH hash;
    BYTE digest[32] = {0};
    DWORD size = sizeof digest;
    if (!CryptAcquireContextA(&provider, NULL, NULL, PROV_RSA_AES, CRYPT_VERIFYCONTEXT)) return 0;
    if (CryptCreateHash(provider, CALG_SHA_256, 0, 0, &hash) && CryptHashData(hash, (const BYTE *)text, length, 0))
        CryptGetHashParam(hash, HP_HASHVAL, digest, &size, 0);
    return digest[0];
}
#endif

int main(int argc, char **argv) {
    int total = argc;
    const char *text = argv[argc - 1];
#ifdef USE_PTHREADS
    pthread_t thread;
    if (pthread_create(&thread, NULL, return_argument, NULL) == 0) pthread_join(thread, NULL);
#endif
#ifdef ACTION_REGISTRY
    total += read_registry_value(text);
#endif
#ifdef ACTION_PROCESSES
    total += count_processes();
#endif
#ifdef ACTION_COPY
    total += CopyFileA(argv[0], text, TRUE);
#endif
#ifdef ACTION_HASH
    total += hash_text(text, text[0] != 0);
#endif
#ifdef ACTION_CONTEXT
    CONTEXT context = {.ContextFlags = CONTEXT_DEBUG_REGISTERS}; /* clears its own hardware breakpoints */
    total += SetThreadContext((HANDLE)(LONG_PTR)-2, &context);
#endif
    printf("%s %d\n", text, total);
    return 0;
}
