from atlasfuse.cli import main

main()
