"""The bytes of large files that never change, from a disk, a mount, a URL or a cache in front of one."""
