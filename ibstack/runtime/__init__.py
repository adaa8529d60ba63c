"""What runs inside the image: scheduler, node agent, workers and clients."""
