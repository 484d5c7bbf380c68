"""What a library learns on held-out scans: how to weigh its network against its atlases."""
