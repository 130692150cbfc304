"""Scoring a model on the log-likelihood tasks of lm-eval, which is an optional package.

lm-eval supplies the prompts and the metrics, and runs only on rank 0. The evaluator supplies the
log-probabilities, in any layout.

    catalog    finds tasks by name, without loading them or torch
    suite      loads them, and turns the answers to their requests into scores
    adapter    the two classes through which lm-eval tokenizes requests and reads their answers
    scorer     makes a family's samples of the requests, and has the evaluator score them
"""
