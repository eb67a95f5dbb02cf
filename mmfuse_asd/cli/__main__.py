"""``python -m mmfuse_asd.cli``, which is also how torchrun starts the command."""

from mmfuse_asd.cli import main

main()
