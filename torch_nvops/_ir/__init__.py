"""The forms that an expression takes, and the rules that hold for every operation.

value            Values: the graph that a call records, with torch's types and shapes
program          a Program: the same as a list of steps, without tensors or sizes, so that it can key a cache
graph            Code: the program lowered to primitive instructions, which a back end runs
lowering         from a program to code; `raising` goes back
frames           how code names a shape without its sizes
differentiation  more Code: the backward and forward-mode derivatives of some
derivatives      a Gradient: backward's code, and what forward saves for it
factoring        takes a row's own numbers out of a sum over it
"""
