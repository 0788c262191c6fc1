"""`impasto tune`: fits forecast plans to a model, and scores them against full runs."""
