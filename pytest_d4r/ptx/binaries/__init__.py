"""Finding modules in DLLs, shared objects, fatbins and folders."""
