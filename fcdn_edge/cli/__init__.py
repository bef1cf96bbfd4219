"""The commands, which parse options, call the library and print the result.

They import the library inside their functions, so that `--help` starts quickly.
"""
