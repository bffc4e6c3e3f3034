"""A reachability check for the Hugging Face Hub.

Without a network, the hub client retries for about 30 seconds per file. Callers check once, and read only the local
cache if the check fails.
"""


def is_hub_reachable(repo_id: str, repo_type: str = "model") -> bool:
    """Returns whether the hub responds to one HEAD request for `repo_id`, sent without retries.

    Any HTTP status counts as a response, so the repository need not exist. In offline mode, no request is sent and the
    result is False.

    Raises:
        HFValidationError: If `repo_id` is malformed.
    """
    from huggingface_hub import errors, get_hf_file_metadata, hf_hub_url

    url = hf_hub_url(repo_id, "README.md", repo_type=repo_type)
    try:
        get_hf_file_metadata(url)
    except Exception as error:  # connection error types depend on the client's HTTP library
        return isinstance(error, errors.HfHubHTTPError)
    return True
