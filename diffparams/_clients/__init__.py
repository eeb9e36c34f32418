"""The verbs over clients, and the sums over clients that they return."""
