"""Check labelled data against a spec, and describe the job and its result."""
