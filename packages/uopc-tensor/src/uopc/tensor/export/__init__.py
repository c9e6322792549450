"""`export`: a function of tensors as C that needs neither Python nor uopc."""
