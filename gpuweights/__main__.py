"""`python -m gpuweights`."""

from .cli import main

raise SystemExit(main())
