"""Everything that talks to other ranks: agreeing on what to do, and moving the bytes."""
