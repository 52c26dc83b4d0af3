"""Entry point of `python -m spatialdeconv`."""

from spatialdeconv.cli import main

if __name__ == "__main__":
    main()
