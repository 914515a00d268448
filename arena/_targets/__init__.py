"""The compilers and runtimes that the loader builds for."""
