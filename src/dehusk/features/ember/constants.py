"""The ordered lists that define EMBER's column indices.

The orders and the keys are those of the formats: versions 1 and 2 by Anderson and Roth (elastic/ember), version 3 by
Joyce et al. (FutureComputing4AI/EMBER2024).
"""


def _split_words(text: str, prefix: str = "") -> tuple[str, ...]:
    return tuple(prefix + word for word in text.split())


# Version 3 counts the strings that match a pattern. By record key: the column suffix and a description of the match.
_PATTERNS = {
    ".click(": ("click", 'contain "click" after any character'),
    "/EmbeddedFile": ("pdf_embedded_file", 'contain the PDF keyword "/EmbeddedFile"'),
    "/FlateDecode": ("pdf_flate_decode", 'contain the PDF keyword "/FlateDecode"'),
    "/URI": ("pdf_uri", 'contain the PDF keyword "/URI"'),
    **{f"/{name}/": (f"unix_{name}", f'contain "/{name}/"') for name in _split_words("bin dev proc tmp usr")},
    "<script": ("script_tag", "open an HTML script tag"),
    "Invoke-Command": ("invoke_command", 'contain "Invoke-Command"'),
    "Invoke-Expression": ("invoke_expression", 'contain "Invoke-Expression"'),
    "Start-process": ("start_process", 'contain "Start-process", with this small p only'),
    "base64string": ("base64_alphabet", "hold the Base64 alphabet without its plus sign (the real one is missed)"),
    "btc_wallet": ("bitcoin_address", "hold 26 letters and digits in a row that could be a Bitcoin address"),
    "dos_msg": ("dos_message", "hold the DOS stub's message"),
    "email_addr": ("email_address", "hold a MAC address (EMBER calls this e-mail addresses, by mistake)"),
    "file_path": ("drive_path", 'hold "C:/" (paths with a backslash are missed)'),
    "ftp": ("ftp", 'contain "ftp:"'),
    "get": ("http_get", 'contain "GET /"'),
    "http": ("http_version", 'contain "HTTP/"'),
    "http://": ("http_url", 'contain "http://"'),
    "https://": ("https_url", 'contain "https://"'),
    "ipv4_addr": ("ipv4_address", "hold an IPv4 address, or a version number that looks like one"),
    "ipv6_addr": ("ipv6_address", "hold something like an IPv6 address"),
    "mac_addr": ("mac_address", "hold a MAC address"),
    "onlick": ("onclick", 'contain "onclick"'),
    "post": ("http_post", 'contain "POST /"'),
    "registry_key": ("registry_key", 'hold "HKCU", "KHEY_" or "KHLM" (misspelt in EMBER: HKEY_ and HKLM are missed)'),
    "url": ("url", "hold a URL"),
    "useragent": ("user_agent", 'contain "User-Agent"'),
    **{
        word: (word, f'contain "{word}"')
        for word in _split_words(
            "base64 cache certificate clipboard command connect cookie create crypt debug decode delete desktop "
            "directory disk download encode enum environment exit file hidden hostname html install internet "
            "javascript keyboard memory module mutex password powershell privilege process remote resource security "
            "service shell snapshot system thread token wallet window"
        )
    },
}
PATTERNS = dict(sorted(_PATTERNS.items()))
PATTERN_KEYS = tuple(PATTERNS)

# A version 3 vector holds an index into each of these two lists.
MACHINES = _split_words(
    "UNKNOWN I386 R3000 R4000 R10000 WCEMIPSV2 ALPHA SH3 SH3DSP SH3E SH4 SH5 ARM THUMB ARMNT AM33 POWERPC POWERPCFP "
    "IA64 MIPS16 ALPHA64 AXP64 MIPSFPU MIPSFPU16 TRICORE CEF EBC RISCV32 RISCV64 RISCV128 LOONGARCH32 LOONGARCH64 "
    "AMD64 M32R ARM64 CEE",
    "IMAGE_FILE_MACHINE_",
)
SUBSYSTEMS = _split_words(
    "UNKNOWN NATIVE WINDOWS_GUI WINDOWS_CUI OS2_CUI POSIX_CUI NATIVE_WINDOWS WINDOWS_CE_GUI EFI_APPLICATION "
    "EFI_BOOT_SERVICE_DRIVER EFI_RUNTIME_DRIVER EFI_ROM XBOX WINDOWS_BOOT_APPLICATION",
    "IMAGE_SUBSYSTEM_",
)
FILE_FLAGS = _split_words(
    "RELOCS_STRIPPED EXECUTABLE_IMAGE LINE_NUMS_STRIPPED LOCAL_SYMS_STRIPPED AGGRESIVE_WS_TRIM LARGE_ADDRESS_AWARE "
    "16BIT_MACHINE BYTES_REVERSED_LO 32BIT_MACHINE DEBUG_STRIPPED REMOVABLE_RUN_FROM_SWAP NET_RUN_FROM_SWAP SYSTEM DLL "
    "UP_SYSTEM_ONLY BYTES_REVERSED_HI"
)
DLL_FLAGS = _split_words(
    "HIGH_ENTROPY_VA DYNAMIC_BASE FORCE_INTEGRITY NX_COMPAT NO_ISOLATION NO_SEH NO_BIND APPCONTAINER WDM_DRIVER "
    "GUARD_CF TERMINAL_SERVER_AWARE"
)
DOS_FIELDS = _split_words(
    "magic cblp cp crlc cparhdr minalloc maxalloc ss sp csum ip cs lfarlc ovno oemid oeminfo lfanew", "e_"
)
DIRECTORIES = _split_words(
    "EXPORT IMPORT RESOURCE EXCEPTION SECURITY BASERELOC DEBUG COPYRIGHT GLOBALPTR TLS LOAD_CONFIG BOUND_IMPORT IAT "
    "DELAY_IMPORT COM_DESCRIPTOR RESERVED"
)
VERSION_FIELDS = tuple(
    f"{part}_{component}_version"
    for component in _split_words("image linker operating_system subsystem")
    for part in ("major", "minor")
)
