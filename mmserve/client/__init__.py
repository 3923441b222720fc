"""What the commands need to call any server that speaks OpenAI's chat protocol."""
