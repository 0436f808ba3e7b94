"""Files: the model file, exports, the archives that are read and the results that are written."""
