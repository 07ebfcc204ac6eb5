"""The IPython extension: magics, headers and the rewriting of cells."""
