"""Plugins written in C++: those of a library in this process, and those of a program that this one builds for."""
