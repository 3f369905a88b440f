// A harmless program that is compiled and never run. A second file, written by corpus.py, defines an ACTION_* constant
// for each action, and the linker removes the unused ones.
package main

import (
	"syscall"
	"unsafe"
)

//go:uintptrescapes
func call(library, function string, arguments ...uintptr) int {
	result, _, _ := syscall.NewLazyDLL(library).NewProc(function).Call(arguments...)
	return int(result)
}

func main() {
	total := 0
	var buffer [308]uint32
	var handle, hash uintptr
	if ACTION_REGISTRY {
		size := uint32(4)
		call("advapi32.dll", "RegOpenKeyExA", 0x80000001, 0, 0, 0x20019, uintptr(unsafe.Pointer(&handle)))
		total += call("advapi32.dll", "RegQueryValueExA", handle, 0, 0, 0, uintptr(unsafe.Pointer(&buffer)), uintptr(unsafe.Pointer(&size)))
	}
	if ACTION_PROCESSES {
		buffer[0] = 568
		snapshot := uintptr(call("kernel32.dll", "CreateToolhelp32Snapshot", 2, 0))
		for call("kernel32.dll", "Process32NextW", snapshot, uintptr(unsafe.Pointer(&buffer))) != 0 {
			total++
		}
	}
	if ACTION_COPY {
		source, target := [2]byte{'a'}, [2]byte{'b'}
		total += call("kernel32.dll", "CopyFileA", uintptr(unsafe.Pointer(&source)), uintptr(unsafe.Pointer(&target)), 1)
	}
	if ACTION_HASH {
		call("advapi32.dll", "CryptAcquireContextA", uintptr(unsafe.Pointer(&handle)), 0, 0, 24, 0xF0000000)
		call("advapi32.dll", "CryptCreateHash", handle, 0x800C, 0, 0, uintptr(unsafe.Pointer(&hash)))
		total += call("advapi32.dll", "CryptHashData", hash, uintptr(unsafe.Pointer(&buffer)), 16, 0)
	}
	if ACTION_CONTEXT {
		total += call("kernel32.dll", "SetThreadContext", ^uintptr(1), uintptr(unsafe.Pointer(&buffer)))
	}
	println(total)
}
