"""Faults that Selvedge must survive, staged with real processes through both C interfaces."""
