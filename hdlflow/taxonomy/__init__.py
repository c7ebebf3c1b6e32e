"""The label hierarchy, its file formats, and the JEL scheme."""
