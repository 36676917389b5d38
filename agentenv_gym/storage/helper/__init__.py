"""The node's file helper, a FUSE daemon that serves layer stacks to VMMs as plain files.

There is one for each cache folder. The first client starts it, and it exits soon after the last
one disconnects. A client holds one connection for each VM, and sends one JSON object a line, whose
"ask" is:

    open       serve the VM's "stacks", whose layers are in "folder"   -> {"names"} of the files
    written    which ranges of the disk have changed?                  -> {"ranges"}
    forget     mark the changed ranges as saved                        -> {}
    touched    which ranges of each stack have been read?              -> {"ranges"}
    stalled    was a read held up in the last "seconds"?               -> {"stalled"}
    waited     for how many of the last "seconds" was a read slow?     -> {"seconds"}
    longest    how long did their slowest read from a server take?     -> {"seconds"}

The only message that is not a reply is {"error"}, sent when one of the VM's files cannot be served.
"""

import os

VERSION = 3
LOW_MEMORY = "--low-memory"
"""The option that makes the helper read ahead less, to keep the page cache small."""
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
