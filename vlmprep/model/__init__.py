"""A model's processor, and what each family of models needs: all that the collator knows of a model."""
