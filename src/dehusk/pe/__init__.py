"""PE parsing, the region map, disassembly, the call graph, and packer and toolchain identification."""
