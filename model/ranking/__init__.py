"""From a query to a list: candidates, features, score, rules and explanations."""
