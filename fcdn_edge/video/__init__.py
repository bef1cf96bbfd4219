"""Frame sources (files, cameras, streams) and result sinks (video, masks, CSV, a live page)."""
