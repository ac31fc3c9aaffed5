"""What rewritten code calls. Each helper records a step, enters another function, or lets Python go on as ever.

calls        finds what to call in the place of a function, a method or a module (known says what each may do)
layers       stands in for the forward of Linear and Identity
steps        calls of functions that have a spelling
repeats      records all the steps of a function of plain arithmetic at once (formulas tells which those are)
natives      calls of torch's other functions, and of unknown code
operators    Python's operators, subscripts, tests and loops
attributes   reading an attribute, which may run a property (quiet tells which need no care)
mappings     reading from a mapping that is written in Python
classes      the tables in which rewritten code finds all these, by an object's class

Before code that we cannot see runs, everything that it could disturb is computed.
"""
