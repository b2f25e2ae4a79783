locals {
  # Of every run in the bucket, so that moving on to another `run` leaves the last one protected.
  records = [for key in ["run", "commits/*", "admin/*", "claims/*"] : "${local.bucket_arn}/*/${key}"]
}

resource "aws_s3_bucket" "this" {
  bucket = var.bucket
}

resource "aws_s3_bucket_public_access_block" "this" {
  bucket                  = aws_s3_bucket.this.id
  block_public_acls       = true
  block_public_policy     = true
  ignore_public_acls      = true
  restrict_public_buckets = true
}

# Nothing but probes expires by age. Records are kept for good, and only the synchronizers know which payloads a
# checkpoint or a paused run still needs.
resource "aws_s3_bucket_lifecycle_configuration" "this" {
  bucket = aws_s3_bucket.this.id

  rule {
    id     = "broken-uploads"
    status = "Enabled"
    filter {
      prefix = ""
    }
    abort_incomplete_multipart_upload {
      days_after_initiation = 2
    }
  }

  rule {
    id     = "probes"
    status = "Enabled"
    filter {
      prefix = "${var.run}/probes/"
    }
    expiration {
      days = 1
    }
  }
}

# These bind everyone, the account's administrators included.
resource "aws_s3_bucket_policy" "this" {
  bucket     = aws_s3_bucket.this.id
  depends_on = [aws_s3_bucket_public_access_block.this]

  policy = jsonencode({
    Version = "2012-10-17"
    Statement = [
      {
        Sid       = "OnlyOverTls"
        Effect    = "Deny"
        Principal = "*"
        Action    = "s3:*"
        Resource  = [local.bucket_arn, "${local.bucket_arn}/*"]
        Condition = { Bool = { "aws:SecureTransport" = "false" } }
      },
      {
        Sid       = "RecordsAreNeverDeleted"
        Effect    = "Deny"
        Principal = "*"
        Action    = "s3:DeleteObject"
        Resource  = local.records
      },
      {
        Sid       = "RecordsAreNeverReplaced"
        Effect    = "Deny"
        Principal = "*"
        Action    = "s3:PutObject"
        Resource  = local.records
        Condition = { Null = { "s3:if-none-match" = "true" } }
      },
    ]
  })
}
