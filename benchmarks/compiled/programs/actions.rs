// A harmless program that is compiled and never run. Each ACTION_* option of `--cfg` adds one action, as in actions.c.
#![allow(dead_code, unused)]

#[link(name = "advapi32")]
extern "system" {
    fn RegOpenKeyExA(root: isize, name: *const u8, options: u32, access: u32, key: *mut usize) -> i32;
    fn RegQueryValueExA(key: usize, name: usize, reserved: usize, kind: usize, value: *mut u32, size: *mut u32) -> i32;
    fn CryptAcquireContextA(provider: *mut usize, container: usize, name: usize, kind: u32, flags: u32) -> i32;
    fn CryptCreateHash(provider: usize, algorithm: u32, key: usize, flags: u32, hash: *mut usize) -> i32;
    fn CryptHashData(hash: usize, data: *const u8, length: u32, flags: u32) -> i32;
}

#[link(name = "kernel32")]
extern "system" {
    fn CreateToolhelp32Snapshot(flags: u32, process: u32) -> usize;
    fn Process32NextW(snapshot: usize, entry: *mut u32) -> i32;
    fn CopyFileA(source: *const u8, target: *const u8, fail_if_exists: i32) -> i32;
    fn SetThreadContext(thread: isize, context: *const u32) -> i32;
}

fn main() {
    let text = std::env::args().last().unwrap_or_default() + "\0";
    let (mut total, mut buffer) = (0, [0u32; 308]);
    #[cfg(ACTION_REGISTRY)]
    unsafe {
        let (mut key, mut size) = (0, 4);
        if RegOpenKeyExA(-0x7FFF_FFFF, text.as_ptr(), 0, 0x20019, &mut key) == 0 {
            total += RegQueryValueExA(key, 0, 0, 0, buffer.as_mut_ptr(), &mut size);
        }
    }
    #[cfg(ACTION_PROCESSES)]
    unsafe {
        let snapshot = CreateToolhelp32Snapshot(2, 0);
        buffer[0] = 568;
        while Process32NextW(snapshot, buffer.as_mut_ptr()) != 0 {
            total += 1;
        }
    }
    #[cfg(ACTION_COPY)]
    unsafe {
        total += CopyFileA(text.as_ptr(), b"copy\0".as_ptr(), 1);
    }
    #[cfg(ACTION_HASH)]
    unsafe {
        let (mut provider, mut hash) = (0, 0);
        if CryptAcquireContextA(&mut provider, 0, 0, 24, 0xF000_0000) != 0
            && CryptCreateHash(provider, 0x800C, 0, 0, &mut hash) != 0
        {
            total += CryptHashData(hash, text.as_ptr(), text.len() as u32, 0);
        }
    }
    #[cfg(ACTION_CONTEXT)]
    unsafe {
        total += SetThreadContext(-2, buffer.as_ptr());
    }
    println!("{} {}", text, total);
}
