"""The one model of threads, control flow and barriers that simulation and analysis share."""
