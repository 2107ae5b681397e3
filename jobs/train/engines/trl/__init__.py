"""TRL's trainers take the steps. The data's order, the learning rate, the saves and the end are ours."""
