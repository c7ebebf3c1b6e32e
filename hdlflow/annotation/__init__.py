"""The review page: label suggestions, their acceptance or rejection, the audit and the export."""
