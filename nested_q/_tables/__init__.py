"""Tables: from a file or a frame to checked, typed columns, and back to a file."""
