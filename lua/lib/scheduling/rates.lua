-- A tenant's cap, and its rates as token buckets that hold a minute's worth.
-- `bucket` is {requests, tokens, time}, and is full where it has no field.
--export exceeds_cap, take_from

local RATES = { 'requests', 'tokens' }

-- A request that is larger than the cap, as after a change of that, goes alone.
local function exceeds_cap(tenant, inflight)
  return inflight > 0 and inflight + (tenant.slots or 1) > tenant.max_inflight
end

local function refill(bucket, tenant, now)
  local minutes = math.max(0, now - (bucket.time or now)) / 60e6
  for _, rate in ipairs(RATES) do
    local limit = tenant[rate .. '_per_minute']
    bucket[rate] = limit and math.min(limit, (bucket[rate] or limit) + limit * minutes) or nil
  end
  bucket.time = now
end

-- Takes a request out of the buckets, or returns {the rate that it exceeds, milliseconds to wait,
-- requests left, tokens left}. One that is larger than a full bucket leaves a debt.
local function take_from(bucket, tenant, now)
  local wanted, refusal = { requests = 1, tokens = tenant.tokens }, nil
  refill(bucket, tenant, now)
  for _, rate in ipairs(RATES) do
    local limit = tenant[rate .. '_per_minute']
    local wait = limit and wanted[rate] > 0 and math.ceil((math.min(wanted[rate], limit) - bucket[rate]) / limit * 60e3) or 0
    if wait > (refusal and refusal[2] or 0) then
      refusal = { rate, wait, math.floor(bucket.requests or 0), math.floor(bucket.tokens or 0) }
    end
  end
  for _, rate in ipairs(RATES) do
    bucket[rate] = bucket[rate] and bucket[rate] - (refusal and 0 or wanted[rate])
  end
  return refusal
end
