"""Models that the user supplies: loading, and scoring that matches the original deployment."""
