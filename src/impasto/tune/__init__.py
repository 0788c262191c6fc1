"""`impasto tune`: searches for the plan that best meets a goal, and scores it against full runs."""
