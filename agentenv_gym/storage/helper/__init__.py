"""The node's file helper, which shows layer stacks to VMMs as plain files, through FUSE.

There is one for each cache folder. The first client starts it, and it exits soon after its last.
A client holds one connection for each VM, and sends one JSON object a line, whose "ask" is:

    open       show the VM's "stacks", whose layers are in "folder"    -> {"names"} of the files
    written    which ranges of the disk have changed?                  -> {"ranges"}
    forget     those have been saved                                   -> {}
    touched    which ranges of each stack have been read?              -> {"ranges"}
    stalled    was a read held up in the last "seconds"?               -> {"stalled"}
    waited     for how many of the last "seconds" was a read slow?     -> {"seconds"}

The helper speaks unasked only to send {"error"}, when it could not serve one of the VM's files.
"""

import os

VERSION = 2
FRUGAL = "--frugal"
LOCK = "lock"
MOUNT = "files"
REPORT = "report.json"
SOCKET = "socket"
DISK = "disk"
"""The one stack that a VM writes to."""
WRITES = "disk-writes"
"""The sparse file, in the VM's folder, that takes the disk's writes."""
UNCACHING = os.O_SYNC
"""Opening a stack with this flag takes it out of the page cache, if only one VM has it."""

Ranges = list[tuple[int, int]]
