"""How the coordinator divides a round's samples among members, and when it closes the round."""
