"""The CPU back end: explicit-vector LLVM IR, linked into one blob with no outside symbols."""
