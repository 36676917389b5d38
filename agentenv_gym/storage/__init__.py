"""Files on the host: layers, the cache, each process's scratch folder, and saved snapshots."""
