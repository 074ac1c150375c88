"""The cases that trainers get wrong, run on truestep, Lightning and Accelerate."""
