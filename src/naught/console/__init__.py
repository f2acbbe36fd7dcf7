"""What the commands print: progress, and errors and warnings in terms of flags. Imports no torch."""
