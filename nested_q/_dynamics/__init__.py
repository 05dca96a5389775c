"""One model of a step, made of parts, and the sources of rows that feed the loop."""
