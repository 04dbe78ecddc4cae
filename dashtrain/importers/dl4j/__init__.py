"""What a Deeplearning4j job sends and stores."""
