"""The lessons: what they import (`kit`), and the tools that list, run, store, hand out and grade them."""
