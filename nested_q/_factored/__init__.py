"""A nested model of a clinical table's transitions, column by column, solved on a finite set of states."""
