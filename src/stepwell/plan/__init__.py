"""Planning: turns a recipe and its options into loops over memory and a layout for the state.

The planner traces the rule and analyses the graph. It knows no rule by name.
"""
