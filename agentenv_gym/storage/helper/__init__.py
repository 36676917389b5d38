"""The node's file helper, which shows layer stacks to VMMs as plain files, through FUSE.

There is one for each cache folder. The first client starts it, and it exits soon after its last.
A client holds one connection for each VM, and sends one JSON object a line:

    {"folder", "memory", "disk"}  opens the VM's stacks    -> {"memory", "disk"}, the files' names
    {"ask": "written"}            the disk's changed ranges -> {"ranges"}
    {"ask": "forget"}             those have been saved     -> {}

The helper speaks unasked only to send {"error"}, when it could not serve one of the VM's files.
"""

VERSION = 1
LOCK = "lock"
MOUNT = "files"
SOCKET = "socket"
WRITES = "disk-writes"
"""The sparse file, in the VM's folder, that takes the disk's writes."""
