"""Other libraries, run in an environment of their own: blackboardx also imports as `blackboard`."""
