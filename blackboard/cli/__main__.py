"""`python -m blackboard.cli`."""

from blackboard.cli import main

if __name__ == "__main__":
    main()
